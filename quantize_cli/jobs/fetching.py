"""A job's source, whose weights are downloaded only once they are needed."""

from dataclasses import dataclass

from quantize_cli.checkpoint.model import Model
from quantize_cli.checkpoint.opening import open_model
from quantize_cli.jobs.progress import Progress


@dataclass
class Input:
    model: Model
    progress: Progress | None
    has_weights: bool = False

    def fetch_weights(self) -> Model:
        if self.model.hub_name and not self.has_weights:
            self.model = open_model(self.model.location, progress=self.progress)
        self.has_weights = True
        return self.model
