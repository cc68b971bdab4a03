"""GRP-Edge."""
