"""The server without SQL or sockets. Each module follows its namesake in `rvp.server`."""
