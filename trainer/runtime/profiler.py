"""Records a window of steps for XProf."""

from pathlib import Path

import jax


class Profiler:
    def __init__(self, folder: Path, first_step: int | None, steps: int) -> None:
        self.folder = folder
        self.window = range(first_step, first_step + steps) if first_step else range(0)
        self.recording = False

    def before_step(self, step: int, state: object) -> None:
        should_record = step in self.window
        if should_record == self.recording:
            return
        jax.block_until_ready(state)  # so that the window holds whole steps
        if self.recording:
            self.close()
            return
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        jax.profiler.start_trace(self.folder, profiler_options=options)
        self.recording = True

    def close(self) -> None:
        if self.recording:
            self.recording = False
            jax.profiler.stop_trace()
