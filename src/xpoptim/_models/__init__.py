"""Reading a model: what each parameter is for, what its axes count, and how deep it lies.

`walk` lists the weights with the modules that hold them. `axes` reads each on its own, `roles` and
`fused` read them beside each other, and `depth` orders the layers. `contents` and `forms` list
all that a checkpoint takes from a model, and how each array is stored. All go by what modules are
and hold, and by a few conventions for names. None knows an architecture.
"""
