"""Channel dependency analysis: which tensor positions must be removed together.

`propagation` applies the operator `rules` to a graph, which merge `slots` into equivalence
classes. `units` numbers the classes that can be gated, and `branches` adds residual branches.
`macs` counts multiply-accumulates independently of the rules.
"""
