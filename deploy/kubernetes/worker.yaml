apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aenv-worker
spec:
  # A worker's machines end with its container, so it drains first. Replace the pods one at a time, by deleting them.
  updateStrategy: { type: OnDelete }
  selector:
    matchLabels: { app.kubernetes.io/name: aenv, app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: aenv, app.kubernetes.io/component: worker }
      # So that it drains if a sandbox arrives just as its node is being removed.
      annotations: { cluster-autoscaler.kubernetes.io/enable-ds-eviction: 'true' }
    spec:
      nodeSelector: { aenv/host: 'true', kubernetes.io/arch: amd64, kubernetes.io/os: linux }
      serviceAccountName: aenv-worker
      enableServiceLinks: false
      terminationGracePeriodSeconds: 600
      containers:
        # It has no liveness probe and no memory limit, since either could end every sandbox of the node at once.
        - name: worker
          image: aenv:0.2.0
          args: [worker]
          envFrom:
            - configMapRef: { name: aenv }
            - secretRef: { name: aenv }
          env:
            - name: AENV_WORKER_ADDRESS
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - name: AENV_KUBERNETES_NODE
              valueFrom:
                fieldRef: { fieldPath: spec.nodeName }
            # With cgroup v2, a container's own cgroup can set no limits for children.
            - { name: AENV_CGROUP_PARENT, value: /aenv }
            # For volumes, with their mount and their claim below.
            # - { name: AENV_VOLUMES_DIR, value: /srv/volumes }
          ports:
            - { name: fleet, containerPort: 8001 }
          readinessProbe:
            tcpSocket: { port: fleet }
          resources:
            requests: { cpu: '1', memory: 2Gi }
          securityContext: { privileged: true }
          volumeMounts:
            - { name: home, mountPath: /var/lib/aenv }
            - { name: cache, mountPath: /var/cache/aenv }
            # A container's own /dev lacks the disks that are made after it starts.
            - { name: dev, mountPath: /dev }
            # For the rule that keeps the node's udev from parsing those disks.
            - { name: udev, mountPath: /run/udev }
            # - { name: volumes, mountPath: /srv/volumes }
      volumes:
        - name: home
          hostPath: { path: /var/lib/aenv, type: DirectoryOrCreate }
        - name: cache
          hostPath: { path: /var/cache/aenv, type: DirectoryOrCreate }
        - name: dev
          hostPath: { path: /dev, type: Directory }
        - name: udev
          hostPath: { path: /run/udev, type: DirectoryOrCreate }
        # - { name: volumes, persistentVolumeClaim: { claimName: aenv-volumes } }
