"""A file or a folder as a stream of bytes. Both ends pack and unpack with this code, and trust no archive."""
