"""SWIM with Lifeguard as pure code. `node.Node` is the way in; `events` is its vocabulary."""
