"""The worker service: `binder run examples.loadflow.worker`."""

import os
import signal
import time

from binder import Binder, Message, binding
from examples.loadflow.messages import JobHeaders, LoadFlowRequest, LoadFlowResult


@binding("loadflow.run", output="loadflow.result")
def run(job: Message[LoadFlowRequest, JobHeaders]) -> LoadFlowResult:
    request = job.payload
    if request.network == "islanded":
        raise ValueError("the network has no slack bus")
    if request.network == "too-big":
        os.kill(os.getpid(), signal.SIGKILL)  # What the kernel does when memory runs out.
    done_at = time.monotonic() + request.seconds
    while time.monotonic() < done_at and not job.cancelled:
        time.sleep(0.01)
    return LoadFlowResult(losses_mw=1.5 * len(request.network))


@binding("loadflow.cancel")
def cancel(order: Message[bytes, JobHeaders], app: Binder) -> None:
    """Every worker hears every cancel. The one that runs the job stops it, and the others say that they could not."""
    result_uuid = order.headers.result_uuid
    if app.cancel(lambda job: job.headers["resultUuid"] == result_uuid, binding="loadflow.run"):
        answer, text = "loadflow.stopped", "loadflow was canceled"
    else:
        answer, text = "loadflow.cancelfailed", "loadflow could not be cancelled"
    app.send(answer, "", headers={**order.properties.headers, "message": text})
