"""The ways to update a set of validated parameters. `_engine.routing` chooses among them."""
