"""The forms that a Hessian can take, behind one protocol."""
