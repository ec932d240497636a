"""One file for each backend, whose `trace` lists the operations of a layer's `call`.

None of them changes a variable.
"""
