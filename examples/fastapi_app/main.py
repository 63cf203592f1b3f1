"""`BINDER_BROKER=memory:// uvicorn examples.fastapi_app.main:api`, then POST `{"name": "Ada"}` to /greetings."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI
from pydantic import BaseModel

from binder import Binder, binding


class Greeting(BaseModel):
    name: str


# Handlers and routes share one loop, so they share state without locks.
greeted: deque[str] = deque(maxlen=100)


@binding("greetings")
async def greet(greeting: Greeting) -> None:
    greeted.append(f"Hello, {greeting.name}")


app = Binder.from_file(Path(__file__).with_name("bindings.yaml"), handlers=[greet])


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with app:
        yield


api = FastAPI(lifespan=lifespan)
api.mount("/binder", app.asgi)  # /binder/health/live, /binder/health/ready and /binder/metrics


@api.post("/greetings", status_code=202)
async def order_greeting(greeting: Greeting) -> None:
    await app.asend("greetings", greeting)


@api.get("/greetings")
async def list_greetings() -> list[str]:
    return list(greeted)
