"""Equalities and inequalities, as a layer on the one loop."""
