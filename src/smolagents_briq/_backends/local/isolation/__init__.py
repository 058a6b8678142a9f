"""The ways to keep a guest process apart from this machine. Each turns a `Plan` into a `Command`."""
