"""Which outputs of a jaxpr depend on which inputs, entry by entry."""
