"""`LocalBackend(preload=[...])`: the host's side of the template, of which each sandbox is a fork."""
