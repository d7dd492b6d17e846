# Four pods that train as one job, and carry on with as few as two while pods are replaced.
# Needs Kubernetes 1.31, your own image, and a ReadWriteMany claim named ftd-store.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  # With no `completions`, the first pod to exit 0 ends the replacing of pods.
  parallelism: 4
  backoffLimit: 8
  podFailurePolicy:
    rules:
      - action: Ignore  # evicted, preempted, or its node has gone
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore  # asked to leave; the state is safe
        onExitCodes:
          operator: In
          values: [75]
      - action: FailJob  # ftd has already tried again, the command line is wrong, or `ftd stop`
        onExitCodes:
          operator: In
          values: [1, 2, 3]
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # the rest of a step, and one checkpoint
      containers:
        - name: train
          image: registry.example.com/train:latest
          # No shell in between, so that SIGTERM reaches the launcher.
          command: [ftd, run]
          args:
            - --nnodes=2:4
            - --nproc-per-node=8
            - --rdzv-id=train
            - --store=/store
            - --node-name=$(POD_NAME)
            - --local-addr=$(POD_IP)
            - --shutdown-timeout=120
            - examples/ddp.py
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: ftd-store}
        - name: shm  # for NCCL and loader workers; ftd's snapshots do not use it
          emptyDir: {medium: Memory}
