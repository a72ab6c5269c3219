"""The servers that connectors are tested against, each with an independent client."""
