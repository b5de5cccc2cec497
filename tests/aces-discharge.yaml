# An ACES task: at hour 24 of a hospital stay, is the patient discharged within five more days?
predicates:
  admission:
    code: { regex: "^HOSPITAL_ADMISSION//" }
  discharge:
    code: { regex: "^HOSPITAL_DISCHARGE//" }
  left:
    expr: or(discharge, admission)

trigger: admission

windows:
  input:
    start: trigger
    end: start + 24h
    start_inclusive: False
    end_inclusive: True
    has:
      left: (None, 0)
    index_timestamp: end
  target:
    start: input.end
    end: start + 5d
    start_inclusive: False
    end_inclusive: True
    label: discharge
