apiVersion: apps/v1
kind: Deployment
metadata:
  name: aenv-api
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: aenv, app.kubernetes.io/component: api }
  template:
    metadata:
      labels: { app.kubernetes.io/name: aenv, app.kubernetes.io/component: api }
    spec:
      automountServiceAccountToken: false
      # The Service below would otherwise become variables named AENV_API_*.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: api
          image: aenv:0.2.0
          args: [api]
          envFrom:
            - configMapRef: { name: aenv }
            - secretRef: { name: aenv }
            # AENV_DATABASE_URL, which workers do not get.
            - secretRef: { name: aenv-database }
          env:
            - { name: AENV_BIND, value: 0.0.0.0 }
            - { name: AENV_TLS_CERT, value: /etc/aenv/tls/tls.crt }
            - { name: AENV_TLS_KEY, value: /etc/aenv/tls/tls.key }
          ports:
            - { name: https, containerPort: 8000 }
          # Not /health, which fails while Temporal is down. Commands and files still work then.
          readinessProbe:
            tcpSocket: { port: https }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tls, mountPath: /etc/aenv/tls, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: aenv-tls }
---
apiVersion: v1
kind: Service
metadata:
  name: aenv-api
spec:
  selector: { app.kubernetes.io/name: aenv, app.kubernetes.io/component: api }
  ports:
    - { name: https, port: 443, targetPort: https }
