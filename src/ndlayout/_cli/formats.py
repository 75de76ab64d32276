"""`ndlayout formats`, which also writes the table in docs/vendors.md."""

import json

import click

from .._layout.vendors import NOTATIONS, VENDORS, Parameter, Vendor
from .terminal import print_table

_HEADINGS = ["format", "axes", "memory", "checked against", "notes"]


@click.command(short_help="List the vendor formats.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--markdown", is_flag=True, help="Print a Markdown table, with sources.")
def formats(as_json: bool, markdown: bool) -> None:
    """Lists the vendor formats: their logical axes, and the tag that each one stands for.

    A * is any number of axes. Orders and tags, such as C, nhwc or OIhw16i16o, need no list.

    \b
    Example:
      ndlayout formats --json
    """
    vendors = VENDORS + NOTATIONS
    if as_json:
        click.echo(json.dumps([_vendor_json(vendor) for vendor in vendors], indent=2))
    elif markdown:
        rows = [[*_HEADINGS, "source"], ["---"] * (len(_HEADINGS) + 1)]
        for vendor in vendors:
            cells = _cells(vendor)
            cells[3] += f": {vendor.ran}" if vendor.ran else ""
            rows.append([*(f"`{cell}`" for cell in cells[:3]), *cells[3:], vendor.source])
        click.echo("\n".join(f"| {' | '.join(row)} |" for row in rows))
    else:
        print_table(_HEADINGS, map(_cells, vendors))


def _evidence(vendor: Vendor) -> str:
    return "running software" if vendor.ran else "documentation only"


def _cells(vendor: Vendor) -> list[str]:
    notes = [vendor.note] if vendor.note else []
    for name, meaning, _, default, narrow in vendor.parameters:
        usual = f"default {default}" if default else "required"
        usual += "".join(f", {value} for {bits}-bit items" for bits, value in narrow)
        notes.append(f"{name}= is {meaning} ({usual}).")
    return [vendor.name, vendor.axes, vendor.memory, _evidence(vendor), " ".join(notes)]


def _parameter_json(parameter: Parameter) -> dict[str, object]:
    narrow = dict(parameter.narrow)
    return {
        "name": parameter.name,
        "meaning": parameter.meaning,
        "default": parameter.default,
        "byte_default": narrow.get(8),
        "nibble_default": narrow.get(4),
    }


def _vendor_json(vendor: Vendor) -> dict[str, object]:
    return {
        "format": vendor.name,
        "axes": vendor.axes,
        "memory": vendor.memory,
        "parameters": [_parameter_json(parameter) for parameter in vendor.parameters],
        "checked_against": _evidence(vendor),
        "check": vendor.ran or None,
        "note": vendor.note,
        "source": vendor.source,
    }
