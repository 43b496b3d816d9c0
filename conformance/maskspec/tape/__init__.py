"""Recording a script's torch operations, and running them again on other values.

`recorder` turns operations into the nodes of `graph`, and `memory` says which value each tensor
holds. `replay` runs nodes again, and `cells` follows single elements back through them.
"""
