from pathlib import Path

from examples.fastapi_app.main import Greeting, greet, greeted


def test_a_greeting_is_kept(binder_kit):
    kit = binder_kit(Path(__file__).with_name("bindings.yaml"), handlers=[greet])
    kit.send("greetings", Greeting(name="Ada"))
    kit.settle()
    assert greeted[-1] == "Hello, Ada"
