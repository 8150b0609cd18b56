"""Watch ops, keep the provenance of bad values, and notice symptoms. `tracer.Tracer` joins the parts."""
