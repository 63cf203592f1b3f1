"""What the two services say to each other."""

from pydantic import BaseModel, Field


class LoadFlowRequest(BaseModel):
    network: str
    seconds: float = 0
    """How long the pretend solver works."""


class LoadFlowResult(BaseModel):
    losses_mw: float


class JobHeaders(BaseModel):
    result_uuid: str = Field(alias="resultUuid")
