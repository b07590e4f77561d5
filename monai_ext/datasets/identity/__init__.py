"""Images of many identities, and verification pairs."""
