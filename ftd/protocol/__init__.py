"""Messages, stored records, framing and authentication."""
