"""This folder has a file for each wire format. To add one, write its file and put its name in `_FORMATS`.

A file's `ENDPOINTS` maps a method and a path, without "/v1", to what answers there: a subclass of `Handler`,
or a function that gives the whole reply. Either gets the `Service` and the request's JSON body.
A handler sets the keys that it reads itself to None, and the others are read as options.

    class AskHandler(Handler):
        def __init__(self, service, body):
            messages = [{"role": "user", "content": body.get("question")}]
            super().__init__(service, body | {"question": None}, [messages])

        def events(self, choice):
            yield from self.run(choice, lambda update: [{"text": update.text}])

        def whole(self):
            return {"answer": self.choices[0].result.text}

    ENDPOINTS = {"POST /ask": AskHandler}
"""

from importlib import import_module

_FORMATS = ["chat", "completions", "responses", "messages", "model_info"]

ENDPOINTS = {
    route: endpoint
    for name in _FORMATS
    for route, endpoint in import_module(f"{__name__}.{name}").ENDPOINTS.items()
}
