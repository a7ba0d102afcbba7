"""Will it fit, how long will it take, what will it cost? `estimate` applied to a user's question."""
