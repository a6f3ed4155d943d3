from dataclasses import dataclass


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | dict | None = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None

    def __post_init__(self):
        if sum(map(bool, (self.json, self.regex, self.grammar, self.json_object, self.structural_tag))) != 1:
            raise ValueError("Only one guide can be used for a request")
