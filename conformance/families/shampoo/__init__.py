"""Both Shampoos with every option, full-matrix AdaGrad, and the primitives."""

from shampoo_ref.conformance.families.shampoo import mistakes, option_mistakes
from shampoo_ref.conformance.families.shampoo.cases import CREDIT, cases
from shampoo_ref.conformance.families.shampoo.oracle import oracle
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.family import Family, ports_in
from shampoo_ref.conformance.mistakes import shared_mistakes

FAMILY = Family(
    cases=cases,
    oracle=oracle,
    plain=PlainShampoo,
    mistakes=ports_in(mistakes, option_mistakes) + shared_mistakes(PlainShampoo),
    credit=CREDIT,
)
