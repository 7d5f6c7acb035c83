"""Turns rustdoc's JSON into lines, one for each promise that a crate makes.

A compatible change only adds lines. So whatever callers must know completely, such as the variants
of an exhaustive enum or the methods that a trait requires, shares one line.
"""

from collections.abc import Iterable, Iterator
from typing import Any

Json = dict[str, Any]

# The compiler implements these, and stable code cannot name them.
UNSTABLE_TRAITS = {"Freeze", "TrivialClone", "UnsafeUnpin"}


def variant_of(value: Json | str) -> tuple[str, Any]:
    """The name and the content of one of rustdoc's enums."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def is_hidden(item: Json) -> bool:
    return {"other": "#[doc(hidden)]"} in item["attrs"]


def is_exhaustive(item: Json) -> bool:
    return "non_exhaustive" not in item["attrs"]


def commas(parts: Iterable[str]) -> str:
    return ", ".join(parts)


class Syntax:
    """Spells types and signatures, without the private modules and the parameters' names."""

    def __init__(self, crate: Json, self_type: str = "Self") -> None:
        self.crate = crate
        self.self_type = self_type

    def name(self, identifier: int) -> str:
        crate, *modules, name = self.crate["paths"][str(identifier)]["path"]
        if crate in ("core", "alloc", "std"):
            return "::".join(["std", *modules[:1], name])
        return f"{crate}::{name}"

    def path(self, path: Json) -> str:
        return self.name(path["id"]) + self.arguments(path["args"])

    def arguments(self, arguments: Json | None) -> str:
        if arguments is None:
            return ""
        kind, inner = variant_of(arguments)
        if kind == "parenthesized":
            return f"({commas(map(self.type, inner['inputs']))}){self.output(inner['output'])}"
        parts = [self.argument(argument) for argument in inner["args"]]
        for constraint in inner["constraints"]:
            kind, binding = variant_of(constraint["binding"])
            value = f" = {self.argument(binding)}" if kind == "equality" else f": {self.bounds(binding)}"
            parts.append(constraint["name"] + value)
        return f"<{commas(parts)}>" if parts else ""

    def argument(self, argument: Json) -> str:
        kind, inner = variant_of(argument)
        if kind == "type":
            return self.type(inner)
        return inner if kind == "lifetime" else inner["expr"]

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(sorted(map(self.bound, bounds)))

    def bound(self, bound: Json) -> str:
        kind, inner = variant_of(bound)
        if kind == "trait_bound":
            return ("?" if inner["modifier"] == "maybe" else "") + self.path(inner["trait"])
        if kind == "use":
            return f"use<{commas(variant_of(captured)[1] for captured in inner)}>"
        return inner

    def type(self, type_: Json) -> str:
        kind, inner = variant_of(type_)
        match kind:
            case "resolved_path":
                return self.path(inner)
            case "generic":
                return self.self_type if inner == "Self" else inner
            case "primitive":
                return inner
            case "tuple":
                return f"({commas(map(self.type, inner))})"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "borrowed_ref":
                lifetime = f"{inner['lifetime']} " if inner["lifetime"] else ""
                return f"&{lifetime}{'mut ' if inner['is_mutable'] else ''}{self.type(inner['type'])}"
            case "raw_pointer":
                return f"*{'mut' if inner['is_mutable'] else 'const'} {self.type(inner['type'])}"
            case "impl_trait":
                return f"impl {self.bounds(inner)}"
            case "dyn_trait":
                traits = sorted(self.path(bound["trait"]) for bound in inner["traits"])
                return "dyn " + " + ".join(traits + ([inner["lifetime"]] if inner["lifetime"] else []))
            case "function_pointer":
                return f"{self.qualifiers(inner['header'])}fn{self.signature(inner['sig'])}"
            case "qualified_path":
                return f"<{self.type(inner['self_type'])}>::{inner['name']}"
        raise ValueError(f"unknown kind of type: {type_}")

    def output(self, output: Json | None) -> str:
        return "" if output is None else f" -> {self.type(output)}"

    def qualifiers(self, header: Json) -> str:
        words = [word for word in ("async", "unsafe") if header[f"is_{word}"]]
        if header["abi"] != "Rust":
            words.append(f'extern "{variant_of(header["abi"])[0]}"')
        return "".join(f"{word} " for word in words)

    def signature(self, signature: Json) -> str:
        inputs = [
            ("self: " if name == "self" else "") + self.type(type_) for name, type_ in signature["inputs"]
        ]
        if signature["is_c_variadic"]:
            inputs.append("...")
        return f"({commas(inputs)}){self.output(signature['output'])}"

    def generics(self, generics: Json) -> str:
        """The parameters, and their bounds wherever those were written."""
        names, conditions = [], []
        for parameter in generics["params"]:
            name = parameter["name"]
            kind, inner = variant_of(parameter["kind"])
            if kind == "lifetime":
                names.append(name)
                conditions += [f"{name}: {other}" for other in inner["outlives"]]
            elif kind == "const":
                names.append(f"const {name}: {self.type(inner['type'])}")
            elif not inner["is_synthetic"]:
                names.append(name + (f" = {self.type(inner['default'])}" if inner["default"] else ""))
                conditions += [f"{name}: {self.bound(bound)}" for bound in inner["bounds"]]
        for predicate in generics["where_predicates"]:
            kind, inner = variant_of(predicate)
            if kind == "lifetime_predicate":
                conditions += [f"{inner['lifetime']}: {other}" for other in inner["outlives"]]
            else:
                conditions += [
                    f"{self.type(inner['type'])}: {self.bound(bound)}" for bound in inner["bounds"]
                ]
        where = f" where {commas(sorted(conditions))}" if conditions else ""
        return f"<{commas(names)}{where}>" if names or conditions else ""


class Listing:
    """Walks a crate from its root, so that items go by the paths that callers write."""

    def __init__(self, crate: Json) -> None:
        self.crate = crate
        self.syntax = Syntax(crate)
        root = self.get(crate["root"])
        self.exports = [] if is_hidden(root) else list(self.exports_of(root["name"], root))
        self.exported = {item["id"] for _, item in self.exports}

    def lines(self) -> list[str]:
        return sorted({line for path, item in self.exports for line in self.describe(path, item)})

    def get(self, identifier: int) -> Json:
        return self.crate["index"][str(identifier)]

    def is_local(self, identifier: int | None) -> bool:
        return self.crate["index"].get(str(identifier), {}).get("crate_id") == 0

    def shown(self, identifiers: Iterable[int | None]) -> list[Json]:
        items = (self.get(identifier) for identifier in identifiers if identifier is not None)
        return [item for item in items if not is_hidden(item)]

    def exports_of(self, prefix: str, module: Json) -> Iterator[tuple[str, Json]]:
        for item in self.shown(module["inner"]["module"]["items"]):
            name = item["name"]
            if use := item["inner"].get("use"):
                name = use["name"]
                if self.is_local(use["id"]):
                    item = self.get(use["id"])
                    if use["is_glob"]:
                        yield from self.exports_of(prefix, item)
                        continue
            if not is_hidden(item):
                yield f"{prefix}::{name}", item
                if "module" in item["inner"]:
                    yield from self.exports_of(f"{prefix}::{name}", item)

    def describe(self, path: str, item: Json, syntax: Syntax | None = None) -> Iterator[str]:
        syntax = syntax or self.syntax
        kind, inner = variant_of(item["inner"])
        match kind:
            case "module" | "macro":
                yield f"{path}: {kind}"
            case "use":
                target = self.crate["paths"][str(inner["id"])]["path"]
                yield f"{path}: use {target[0] if len(target) == 1 else syntax.name(inner['id'])}"
            case "function":
                generics = syntax.generics(inner["generics"])
                yield f"{path}: {syntax.qualifiers(inner['header'])}fn{generics}{syntax.signature(inner['sig'])}"
                if inner["header"]["is_const"]:
                    yield f"{path}: const fn"
            case "constant" | "assoc_const":
                yield f"{path}: const {syntax.type(inner['type'])}"
            case "static":
                yield f"{path}: static {'mut ' if inner['is_mutable'] else ''}{syntax.type(inner['type'])}"
            case "type_alias":
                yield f"{path}: type{syntax.generics(inner['generics'])} = {syntax.type(inner['type'])}"
            case "assoc_type":
                yield f"{path}: type{syntax.generics(inner['generics'])} {syntax.bounds(inner['bounds'])}".strip()
            case "struct_field":
                yield f"{path}: field {syntax.type(inner)}"
            case "struct":
                yield f"{path}: struct{syntax.generics(inner['generics'])}"
                yield from self.fields(path, item)
                yield from self.implementations(path, inner["impls"])
            case "enum":
                yield from self.enum(path, item)
                yield from self.implementations(path, inner["impls"])
            case "trait":
                yield from self.trait(path, inner)
            case _:
                raise ValueError(f"{path} is an unknown kind of item: {kind}")

    def fields(self, path: str, item: Json) -> Iterator[str]:
        """Of a struct or a variant. If callers can write it out whole, it cannot gain any."""
        form, content = variant_of(variant_of(item["inner"])[1]["kind"])
        if content is None:
            identifiers, has_private = [], False
        elif form == "tuple":
            identifiers, has_private = content, None in content
        else:
            identifiers, has_private = content["fields"], content["has_stripped_fields"]
        fields = self.shown(identifiers)
        for field in fields:
            yield from self.describe(f"{path}::{field['name']}", field)
        if is_exhaustive(item) and not has_private and len(fields) == len(identifiers):
            names = commas(sorted(field["name"] for field in fields))
            yield f"{path}: has no fields" if content is None else f"{path}: has only the fields {{{names}}}"

    def enum(self, path: str, item: Json) -> Iterator[str]:
        enum = item["inner"]["enum"]
        variants = [self.get(identifier) for identifier in enum["variants"]]
        yield f"{path}: enum{self.syntax.generics(enum['generics'])}"
        if is_exhaustive(item):
            yield f"{path}: has only the variants {{{commas(sorted(each['name'] for each in variants))}}}"
        # Callers can cast such an enum to an integer.
        is_numbered = all(each["inner"]["variant"]["kind"] == "plain" for each in variants)
        number = -1
        for variant in variants:
            stated = variant["inner"]["variant"]["discriminant"]
            number = int(stated["value"]) if stated else number + 1
            if not is_hidden(variant):
                yield f"{path}::{variant['name']}: variant" + (f" = {number}" if is_numbered else "")
                yield from self.fields(f"{path}::{variant['name']}", variant)

    def trait(self, path: str, trait: Json) -> Iterator[str]:
        def is_required(member: Json) -> bool:
            kind, inner = variant_of(member["inner"])
            return not inner[{"function": "has_body", "assoc_const": "value", "assoc_type": "type"}[kind]]

        parents = f": {self.syntax.bounds(trait['bounds'])}" if trait["bounds"] else ""
        qualifier = "unsafe " if trait["is_unsafe"] else ""
        yield f"{path}: {qualifier}trait{self.syntax.generics(trait['generics'])}{parents}"
        # Hidden members too: an implementation outside the crate would lack them.
        required = sorted(member["name"] for member in map(self.get, trait["items"]) if is_required(member))
        yield f"{path}: requires only {{{commas(required)}}}"
        if trait["is_dyn_compatible"]:
            yield f"{path}: dyn compatible"
        for member in self.shown(trait["items"]):
            yield from self.describe(f"{path}::{member['name']}", member)
        yield from self.implementations(path, trait["implementations"])

    def implementations(self, path: str, identifiers: list[int]) -> Iterator[str]:
        for block in self.shown(identifiers):
            impl = block["inner"]["impl"]
            if impl["is_negative"] or impl["blanket_impl"] or not self.is_promised(impl):
                continue
            self_type = self.syntax.type(impl["for"])
            syntax = Syntax(self.crate, self_type)
            generics = syntax.generics(impl["generics"])
            if impl["trait"] is None:
                for member in self.shown(impl["items"]):
                    for line in self.describe(f"{path}::{member['name']}", member, syntax):
                        yield line + (f" in impl{generics}" if generics else "")
                continue
            heading = f"{path}: impl{generics} {syntax.path(impl['trait'])} for {self_type}"
            yield heading
            for member in self.shown(impl["items"]):
                if associated := member["inner"].get("assoc_type"):
                    yield f"{heading} {{ type {member['name']} = {syntax.type(associated['type'])} }}"

    def is_promised(self, impl: Json) -> bool:
        """Whether callers can name both the trait and the type."""
        trait = impl["trait"]
        if trait and trait["path"].rpartition("::")[2] in UNSTABLE_TRAITS:
            return False
        named = [path["id"] for path in (trait, impl["for"].get("resolved_path")) if path]
        return all(identifier in self.exported or not self.is_local(identifier) for identifier in named)
