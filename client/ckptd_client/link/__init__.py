"""A rank's side of the socket: finding a daemon, and handing saves over to it."""
