"""A load generator and its reports. It knows a server only by what crosses the wire."""
