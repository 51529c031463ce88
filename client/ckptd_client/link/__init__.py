"""A rank's side of the socket: handing saves over to whichever daemon is there."""
