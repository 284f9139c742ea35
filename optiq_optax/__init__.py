"""OptiQ and AdaptiveMomentum: two optimisers for JAX and Optax."""
