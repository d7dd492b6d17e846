"""`ftd run`: acts on its daemon's orders, as the user."""
