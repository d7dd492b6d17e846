"""Who is in the job: liveness, the choice of coordinator, the roll call and the next members."""
