"""The candidate's training steps against the reference's."""
