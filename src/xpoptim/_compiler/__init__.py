"""From a rule to machine code: trace it to a graph, split that into passes, lower the passes.

A lowering sees only the graph. None knows any optimizer.
"""
