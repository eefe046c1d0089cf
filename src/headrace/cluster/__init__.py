"""Replicas on Ray Serve: a gateway hands each HTTP request to one of several whole servers."""
