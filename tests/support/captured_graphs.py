"""Captures graphs in the test's own process, as if Inductor were their backend, and loads the entries again."""

import os

import torch

from farm.campaign.document import read_value
from farm.campaign.plan import plan_campaign
from farm.campaign.recapture import keep_edits
from farm.runtime.capture.graphs.recorder import RecordedGraph
from farm.runtime.capture.session import CaptureSession, CaptureSettings
from farm.runtime.inductor.graphs import graph_key
from farm.runtime.inductor.outlines import Outline
from farm.runtime.timing import TIMING_VARIABLE
from farm.tuners.inductor.model import InductorModel


class Seen:
    """Acts as a backend that runs graphs in eager mode, and keeps what serving would know them by."""

    def __init__(self, settings=None):
        self.settings, self.keys, self.outlines = settings, [], []

    def __call__(self, graph, inputs):
        self.keys.append(graph_key(graph, inputs))
        self.outlines.append(Outline.of(graph, inputs))
        if self.settings is None:
            return graph.forward
        return RecordedGraph(self.settings, "inductor", graph, inputs).compile(lambda: graph.forward, inputs)


class Captured:
    """Captures `program(backend)` into a campaign file. It may be called again."""

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "app.yaml"

    def __call__(self, program, is_whole=True):
        torch.compiler.reset()
        session = CaptureSession(self.out)
        del os.environ[TIMING_VARIABLE]  # this process's stopwatch would outlast the test
        try:
            program(seen := Seen(CaptureSettings.in_force()))
        finally:
            session.finish(is_whole, keep_edits)
            torch.compiler.reset()
        return seen

    @property
    def entries(self):
        return read_value(self.out.read_text())["workloads"]

    @property
    def requests(self):
        return [item.request for item in plan_campaign(self.out).items]

    def model(self, request, **sizes):
        return InductorModel.load(self.folder, request.spec["inductor"], request.shape | sizes, request.spec).to("cpu")

    def retraced(self, request):
        """Returns what a worker's backend sees of a request's model."""
        model, seen = self.model(request), Seen()
        torch.compiler.reset()
        model.run(model.compiled(seen.__call__))
        return seen
