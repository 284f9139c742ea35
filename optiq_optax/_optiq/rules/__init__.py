"""The step rules: from a quadratic model to a step."""
