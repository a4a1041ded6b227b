"""The exchange of a world of one, which has no window and no handshake."""
