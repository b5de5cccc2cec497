"""The ids of the OMOP concepts that change how a row is read. Visits' are in `visit_types.py`, units' in `units.py`."""


def _ids(*spans: int | tuple[int, int]) -> frozenset[str]:
    """Spells out ids, of which a pair stands for itself and all between."""
    ids: set[int] = set()
    for span in spans:
        first, last = span if isinstance(span, tuple) else (span, span)
        ids.update(range(first, last + 1))
    return frozenset(map(str, ids))


NO_CONCEPT = "0"
GENDERS = {"8507": "M", "8532": "F"} | dict.fromkeys(("0", "8521", "8551", "8570"))
MEASURES = {"3025315": "weight_kg", "3036277": "height_cm"}
DIED = "4216643"
STILL_PATIENT = "32220"
BILLING_CONCEPTS = range(2_000_000, 2_900_000)
"""Where the procedures of ICD-9, ICD-10-PCS, CPT and HCPCS are numbered, all but the newest."""
EQUALS = "4172703"
OPERATORS = {"4171756": "<", "4171754": "<=", "4172704": ">", "4171755": ">="}

BILLING_TYPES = _ids(
    (32810, 32814),  # Claim, its authorization, discharge and enrolment records, and Cost record.
    32816,  # Dental claim.
    32821,  # EHR billing record.
    (32844, 32846),  # Facility claim, its detail and its header.
    (32852, 32855),  # Hospital cost, and Inpatient claim.
    (32859, 32861),  # Outpatient claim.
    (32863, 32864),  # What a patient paid.
    (32866, 32869),  # Payer system records, and Pharmacy claim.
    (32871, 32876),  # Professional claim, and a provider's charges and costs.
    32881,  # Standard algorithm from claims.
    32886,  # Vision claim.
    32019,  # This and the rest are from before 2020: EHR billing diagnosis,
    (38000183, 38000244),  # a diagnosis's position on a claim,
    (38000248, 38000274),  # and a procedure's.
)
"""Every kind of claim and of cost record in the Type Concept vocabulary."""
SUMMARY_TYPES = _ids((32823, 32824), 44814637)
"""EHR discharge record, EHR discharge summary, and the older Discharge summary."""
KNOWN_TYPES = BILLING_TYPES | _ids(
    (32809, 32886),  # The whole Type Concept vocabulary.
    32020,  # The rest are from before 2020: EHR encounter diagnosis,
    38000245,  # a problem list,
    (38000175, 38000181),  # prescriptions and doses,
    (38000275, 38000282),  # orders and observations,
    (44814637, 44814646),  # notes,
    (44818701, 44818704),  # and examinations and lab results.
)
