"""docs/composite.md: full-matrix AdaGrad with a penalty, a constraint, or both."""

from shampoo_ref.conformance.families.composite import mistakes
from shampoo_ref.conformance.families.composite.cases import cases
from shampoo_ref.conformance.families.composite.oracle import oracle
from shampoo_ref.conformance.families.composite.plain import PlainComposite
from shampoo_ref.conformance.family import Family, ports_in

FAMILY = Family(cases=cases, oracle=oracle, plain=PlainComposite, mistakes=ports_in(mistakes))
