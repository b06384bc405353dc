"""The ML engineer's pages."""

from covey.server.console.learning import clips, evidence, launch, rollout, runs

AREAS = runs.area, launch.area, clips.area, evidence.area, rollout.area
