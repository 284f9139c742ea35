"""The loop that every rule, curvature form and front end shares."""
