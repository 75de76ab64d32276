"""The verbs with which a call tells its recording what a replay must do. See `_core.pyi`.

Each can make a tape wrong, so only `_program`, `_interop` and `fuse` may import them.
"""

from .._core import tape

derive, conclude, observe, unrecorded = tape.derive, tape.conclude, tape.observe, tape.unrecorded
constant, commit, spoil, recording = tape.constant, tape.commit, tape.spoil, tape.recording
