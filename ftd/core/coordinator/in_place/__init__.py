"""The coordinator's decisions for `--in-place`, where trainers park and are connected anew.

- `survivors`: whose processes could go on, and what rules that out.
- `standbys`: which hosts do the script's set-up alone, and how far they are.
- `seating`: who trains next, in an order that the kept processes can follow.
- `resumption`: the state that they go on from.
- `outlook`: how a drain or a join is to be made, while the job still trains.
- `recovery`: takes a generation through the phase PARKING, or gives the reason to restart.
"""
