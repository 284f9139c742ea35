"""OptiQ: second-order minimisation by quiescence."""
