"""How the objective is traced, and how a solve is compiled."""
