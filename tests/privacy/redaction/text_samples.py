"""Text for both modes of the scrubber."""

from hypothesis import strategies as st

COMMANDS = [
    "stop",
    "emergency stop!",
    "stand up",
    "sit down and wait here",
    "hey robot, follow me",
    "move forward two meters",
    "walk back forty five centimetres, then lie down",
    "turn left 90 degrees",
    "set speed to 0.5 m/s",
    "go to dock 3",
    "go back to the charging station",
    "wait 5 seconds",
    "pick up the red cube and put it in the bin",
    "grab the other one",
    "bring me two cups of coffee",
    "open the top drawer",
    "mark the spot",
    "the robot will stop at max speed",
    "don't touch the glass",
    "climb the stairs slowly",
    "wipe the table with the sponge",
    "hand me the screwdriver",
    "take the trash outside",
    "inspect the valve in zone 4",
    "lower your arm by 10cm",
    "close the gripper gently",
    "put the plates in the dishwasher",
    "avoid the puddle on your right",
    "pick_up_cup",
    "near-fall on wet floor",
    "operator took over: left rear leg stuck",
    "camera_0 missing for 2.5 s",
    "battery at 15%",
    "task failed, retrying",
    "slipped on gravel and recovered",
]

# Each nearly matches some rule or pattern when it is repeated.
WORST_CASES = ["a", "1", "a.", "a@", "a'", "1-", "one ", "a at ", "a dot ", "oh ", "1 oh ", " "]

_PIECES = st.sampled_from(
    [*" \n\r.@-'", "\u2028", "\ud800", "dot", "at", "five", "3", "m", "dock", "the", "Ngozi", "pin"]
)
LINES = st.lists(_PIECES | st.text(st.characters(), max_size=8), max_size=30).map("".join)
