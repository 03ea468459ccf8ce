"""The life of a training run: when it saves and stops, and what it logs.

Read `run.py` first. Then `save_policy.py` decides when a save is due, `loop.py` finds where in the
program's loop to take it, `saver.py` and `checkpointer.py` take it, and `replay.py` leads a
restarted program back to that point. `telemetry/` writes the logs, and `report/` reads them.
`loader.position` defines pass, turn, look and feed. Further terms:

run            all the training in one directory
job            one execution of the program, of which a run may take many
rerun          a job that resumes from a checkpoint, and so runs the program from its top again
request        the loop asking a loader for a batch or an epoch
reentry point  the request at which a checkpoint was taken, and at which a rerun resumes
replay         a rerun's way to that point. What it changes on the way is undone
leader         the loader that the training loop iterates over
owed           of a save: due, and waiting for a reentry point
resumable      of a checkpoint: a rerun may start from it. One from the middle of a loop's body is
               not, until it is *completed* by a later state of the same step
facts          the run's own entries in a checkpoint, such as its step, beside the user's state
set-up         the program's code outside its loops
"""
