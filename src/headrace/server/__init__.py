"""The one ASGI app that holds every protocol, and the HTTP server that runs it."""
