"""SOAP, KL-Shampoo and Muon, as docs/relatives.md specifies them."""

from shampoo_ref.conformance.families.relatives import mistakes
from shampoo_ref.conformance.families.relatives.cases import cases
from shampoo_ref.conformance.families.relatives.oracle import oracle
from shampoo_ref.conformance.families.relatives.plain import PlainRelatives
from shampoo_ref.conformance.family import Family, ports_in
from shampoo_ref.conformance.mistakes import shared_mistakes

FAMILY = Family(
    cases=cases,
    oracle=oracle,
    plain=PlainRelatives,
    mistakes=ports_in(mistakes) + shared_mistakes(PlainRelatives),
)
